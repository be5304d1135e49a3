FrozenLake*:
  steps: 5000
  hidden_sizes: [64, 64]
  learning_rate: 3e-3
  discount: 0.95
  expectile: 0.9
  temperature: 0.01
  target_rate: 0.05
  batch_size: 256
  normalize_observations: false
  normalize_rewards: false
Pendulum-v1:
  steps: 20_000
  num_envs: 4
  hidden_sizes: [64, 64]
  batch_size: 128
  samples_per_insert: 128
  learning_rate: 3e-3
  discount: 0.98
  expectile: 0.8
  target_rate: 0.02
