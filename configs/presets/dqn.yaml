CartPole-v1:
  steps: 50_000
  hidden_sizes: [64, 64]
  learning_rate: 2e-3
  learning_rate_schedule: linear
  n_step: 5
  dueling: true
  num_envs: 8
  epsilon_end: 0.02
