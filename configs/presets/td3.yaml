HalfCheetah-v*:
  steps: 1_000_000
  num_envs: 8
  hidden_sizes: [128, 128]
  activation: elu
  normalize_observations: true
  batch_size: 128
  samples_per_insert: 64
  updates_per_call: 32
  discount: 0.985
  exploration_noise: 0.25
  smoothing_noise: 0.2
  random_steps: 10_000
  min_replay_size: 10_000
  learning_rate: 5e-4
  critic_learning_rate: 2e-3
  learning_rate_schedule: linear
  target_rate: 0.02
  normalization: none
  normalize_rewards: false
  n_step: 1
