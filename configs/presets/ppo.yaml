CartPole-v1:
  steps: 100_000
  sequence_length: 64
  minibatches: 2
  gae_lambda: 0.9
  normalize_observations: true
  learning_rate: 2e-3
  learning_rate_schedule: linear
  decay_clip_range: true
troupe/CartPoleNoVelocity-v1:
  steps: 200_000
  core: gru
  core_size: 32
  hidden_sizes: [32]
  normalize_observations: true
  num_envs: 32
  sequence_length: 32
  epochs: 6
  minibatches: 4
  discount: 0.98
  gae_lambda: 0.9
  learning_rate: 2e-3
  learning_rate_schedule: linear
