troupe/CartPoleNoVelocity-v1:
  steps: 300_000
  core: gru
  core_size: 32
  hidden_sizes: [32]
  num_envs: 32
  learning_rate: 5e-3
  learning_rate_schedule: linear
  samples_per_insert: 6
  target_period: 40
  n_step: 8
