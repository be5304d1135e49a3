FrozenLake*:
  steps: 5000
  hidden_sizes: [64, 64]
  learning_rate: 3e-3
  discount: 0.95
  expectile: 0.9
  temperature: 0.01
  target_rate: 0.05
