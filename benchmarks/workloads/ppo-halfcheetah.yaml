agent: ppo
env: HalfCheetah-v5
steps: 40_960
num_envs: 8
sequence_length: 256
epochs: 10
minibatches: 32
hidden_sizes: [64, 64]
discount: 0.99
gae_lambda: 0.95
learning_rate: 3e-4
learning_rate_schedule: linear
clip_range: 0.2
min_advantage_std: 0  # the peers have none
decay_clip_range: false
initial_scale: 1
normalize_observations: true
normalize_rewards: true
eval_every: 0
eval_episodes: 20
