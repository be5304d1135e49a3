Pendulum-v1:
  steps: 20_000
  num_envs: 4
  hidden_sizes: [64, 64]
  batch_size: 128
  samples_per_insert: 128
  updates_per_call: 32
  learning_rate: 5e-3
  learning_rate_schedule: cosine
  discount: 0.98
  n_step: 3
  target_rate: 0.03
  normalization: layer
  random_steps: 400
  min_replay_size: 400
HalfCheetah-v*:
  <<: &base  # The presets that name this were tuned on top of these values.
    normalization: none
    normalize_rewards: false
    n_step: 1
    batch_size: 256
  steps: 300_000
  num_envs: 8
  hidden_sizes: [128, 128]
  normalize_observations: true
  batch_size: 128
  samples_per_insert: 64
  updates_per_call: 32
  learning_rate: 2e-3
  learning_rate_schedule: cosine
  discount: 0.98
  target_rate: 0.02
  initial_temperature: 0.2
  random_steps: 5000
  min_replay_size: 5000
Acrobot-v1:
  <<: *base
  steps: 100_000
  num_envs: 8
  hidden_sizes: [64, 64]
  normalization: layer
  normalize_observations: true
  batch_size: 64
  samples_per_insert: 16
  learning_rate: 2e-3
  learning_rate_schedule: cosine
  n_step: 3
  target_rate: 0.02
  initial_temperature: 0.1
MountainCarContinuous-v0:
  <<: *base
  steps: 20_000
  num_envs: 4
  hidden_sizes: [64, 64]
  normalize_observations: true
  batch_size: 128
  samples_per_insert: 64
  learning_rate: 2e-3
  learning_rate_schedule: cosine
  n_step: 3
  target_rate: 0.03
  initial_temperature: 0.1
FetchReach-*:
  <<: *base
  steps: 20_000
  num_envs: 4
  hidden_sizes: [64, 64]
  normalize_observations: true
  batch_size: 128
  samples_per_insert: 64
  learning_rate: 2e-3
  learning_rate_schedule: cosine
  discount: 0.95
  target_rate: 0.02
  initial_temperature: 0.1
troupe/CartPoleNoVelocity-v1:
  <<: *base
  steps: 100_000
  num_envs: 8
  core: gru
  core_size: 32
  hidden_sizes: [64]
  normalize_observations: true
  samples_per_insert: 32
  learning_rate: 2e-3
  learning_rate_schedule: cosine
  n_step: 5
  target_rate: 0.02
  initial_temperature: 0.1
