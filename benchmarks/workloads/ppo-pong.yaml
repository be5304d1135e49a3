agent: ppo
env: ALE/Pong-v5
steps: 8192
num_envs: 8
sequence_length: 128
epochs: 4
minibatches: 4
hidden_sizes: [512]
learning_rate: 2.5e-4
learning_rate_schedule: linear
clip_range: 0.1
entropy_cost: 0.01
min_advantage_std: 0  # the peers have none
normalize_rewards: false
reward_clip: null  # Pong's rewards are 1 and -1
eval_episodes: 0
normalize_observations: false
gae_lambda: 0.95
