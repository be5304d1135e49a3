agent: ppo
env: Pendulum-v1
steps: 299_008
num_envs: 4
sequence_length: 1024
epochs: 2
minibatches: 16
hidden_sizes: [64, 64]
activation: relu
discount: 0.9
gae_lambda: 0.95
learning_rate: 1e-3
learning_rate_schedule: constant
max_gradient_norm: null  # RLtools has none
clip_range: 0.2
decay_clip_range: false
min_advantage_std: 0
entropy_cost: 0
initial_scale: 0.5
normalize_observations: false
normalize_rewards: false
eval_every: 0
eval_episodes: 20
