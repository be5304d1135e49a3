CartPole-v1:
  steps: 500_000
  num_envs: 32
  batch_size: 16
  activation: relu
  normalize_observations: true
  discount: 0.98
  gae_lambda: 0.8
  learning_rate: 3e-3
  learning_rate_schedule: linear
Acrobot-v1:
  steps: 300_000
  num_envs: 32
  batch_size: 16
  normalize_observations: true
  learning_rate_schedule: linear
Pendulum-v1:
  steps: 400_000
  num_envs: 64
  batch_size: 16
  activation: relu
  normalize_observations: true
  discount: 0.92
  gae_lambda: 0.7
  top_fraction: 1
  temperature_bound: 0.3
  learning_rate: 5e-3
  learning_rate_schedule: linear
troupe/CartPoleNoVelocity-v1:
  steps: 300_000
  core: gru
  core_size: 32
  hidden_sizes: [32]
  normalize_observations: true
  num_envs: 32
  batch_size: 16
  discount: 0.98
  learning_rate: 5e-3
  learning_rate_schedule: linear
  gae_lambda: 0.8
