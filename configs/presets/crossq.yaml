Hopper-v*: &mujoco
  steps: 100_000
  num_envs: 4
  hidden_sizes: [128, 128]
  batch_size: 128
  samples_per_insert: 128
  learning_rate: 1.5e-3
  learning_rate_schedule: cosine
  initial_temperature: 0.2
  random_steps: 5000
  min_replay_size: 5000
  normalize_observations: false
  normalize_rewards: false
Walker2d-v*:
  <<: *mujoco
  n_step: 3
  learning_rate_schedule: linear
HalfCheetah-v*:
  <<: *mujoco
  activation: elu
  samples_per_insert: 384
  learning_rate_schedule: linear
