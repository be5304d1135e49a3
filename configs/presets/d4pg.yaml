Pendulum-v1:
  steps: 20_000
  num_envs: 4
  hidden_sizes: [64, 64]
  batch_size: 128
  samples_per_insert: 96
  updates_per_call: 24
  learning_rate: 2e-3
  learning_rate_schedule: cosine
  discount: 0.98
dm_control/cartpole-balance:
  steps: 40_000
  hidden_sizes: [64, 64]
  batch_size: 128
  samples_per_insert: 48
  n_step: 5
  learning_rate: 2e-3
  learning_rate_schedule: linear
  min_value: 0
  max_value: 100
  normalize_observations: false
  normalize_rewards: false
