Pendulum-v1:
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
  steps: 100_000
  num_envs: 8
  hidden_sizes: [64, 64]
  normalization: layer
  normalize_observations: true
  batch_size: 128
  samples_per_insert: 48
  critic_learning_rate: 3e-3
  learning_rate_schedule: cosine
  n_step: 8
  target_period: 25
  action_samples: 8
  kl_mean_bound: 0.03
  kl_scale_bound: 1e-5
  normalize_rewards: false
