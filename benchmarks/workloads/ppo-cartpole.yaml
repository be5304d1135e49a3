agent: ppo
env: CartPole-v1
steps: 100_096
num_envs: 8
sequence_length: 32
epochs: 20
minibatches: 1
hidden_sizes: [64, 64]
discount: 0.98
gae_lambda: 0.8
learning_rate: 1e-3
learning_rate_schedule: linear
clip_range: 0.2
min_advantage_std: 0  # the peers have none
decay_clip_range: true
normalize_observations: false
normalize_rewards: false
eval_every: 0
eval_episodes: 20
