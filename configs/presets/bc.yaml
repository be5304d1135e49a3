CartPole-v1:
  steps: 3000
  hidden_sizes: [64, 64]
  learning_rate: 3e-3
FrozenLake*:
  steps: 5000
  hidden_sizes: [64, 64]
  learning_rate: 3e-3
Pendulum-v1:
  steps: 5000
  hidden_sizes: [64, 64]
  learning_rate: 5e-3
  bc_loss: mse
