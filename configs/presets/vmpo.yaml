CartPole-v1:
  steps: 500_000
  num_envs: 32
  batch_size: 16
  learning_rate_schedule: linear
Acrobot-v1:
  steps: 1_000_000
  num_envs: 32
  batch_size: 16
  learning_rate_schedule: linear
  normalize_observations: true
Pendulum-v1:
  steps: 2_000_000
  num_envs: 64
  batch_size: 32
  discount: 0.95
  learning_rate_schedule: linear
  normalize_observations: true
troupe/CartPoleNoVelocity-v1:
  steps: 400_000
  core: gru
  core_size: 32
  hidden_sizes: [32]
  normalize_observations: true
  num_envs: 32
  batch_size: 16
  discount: 0.98
  learning_rate: 5e-3
  learning_rate_schedule: linear
