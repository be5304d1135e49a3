Pendulum-v1:
  steps: 10_000
  hidden_sizes: [64, 64]
  batch_size: 128
  learning_rate: 3e-3
  learning_rate_schedule: cosine
  discount: 0.98
  target_period: 50
  temperature: 0.01
