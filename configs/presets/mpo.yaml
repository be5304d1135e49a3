Pendulum-v1: &small
  steps: 20_000
  num_envs: 4
  hidden_sizes: [64, 64]
  normalization: layer
  batch_size: 64
  samples_per_insert: 32
  learning_rate: 3e-3
  learning_rate_schedule: cosine
  discount: 0.98
  target_period: 25
  action_samples: 12
dm_control/cartpole-*:
  <<: *small
  steps: 100_000
  discount: 0.99
  n_step: 5
  samples_per_insert: 24
