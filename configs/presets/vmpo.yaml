CartPole-v1:
  steps: 300_000
  num_envs: 32
  hidden_sizes: [32, 32]
  normalize_observations: true
  sequence_length: 16
  discount: 0.995
  learning_rate: 3e-3
  learning_rate_schedule: linear
Acrobot-v1:
  steps: 300_000
  num_envs: 32
  batch_size: 16
  sequence_length: 20
  normalize_observations: true
  learning_rate_schedule: linear
  gae_lambda: 0.95
  kl_bound: 0.01
Pendulum-v1:
  steps: 400_000
  num_envs: 64
  batch_size: 16
  sequence_length: 20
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
  discount: 0.99
  learning_rate: 4e-3
  learning_rate_schedule: linear
gymnax/*-MinAtar: &minatar
  steps: 10_000_000
  image_torso: flatten  # on a CPU, convolutions take several times as long
  hidden_sizes: [128, 64]
  activation: relu
  normalization: layer
  share_torso: true
  num_envs: 32
  batch_size: 32
  sequence_length: 20
  discount: 0.997
  gae_lambda: 0.9
  center_weights: true
  entropy_cost: 0.01
  entropy_reward: 0.015
  optimizer: adamw
  weight_decay: 0.03
  top_fraction: 1
  temperature_bound: 0.01
  kl_bound: 5e-3
  learning_rate: 3e-3
  learning_rate_schedule: linear
pgx/minatar-*: *minatar
ALE/*: &atari
  steps: 50_000_000
  eval_max_steps: 27_000
  hidden_sizes: [512]
  reward_clip: 1
  activation: relu
  num_envs: 8
  batch_size: 32
  sequence_length: 63
  learning_rate: 1e-4
  target_period: 10
'*NoFrameskip*': *atari
