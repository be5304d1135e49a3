CartPole-v1:
  steps: 500_000
  num_envs: 32
  hidden_sizes: [32, 32]
  sequence_length: 32
  vtrace_lambda: 0.95
  max_gradient_norm: 0.5
Acrobot-v1:
  steps: 300_000
  num_envs: 32
  batch_size: 16
  normalize_observations: true
  vtrace_lambda: 0.95
  entropy_cost: 0.003
Pendulum-v1:
  steps: 500_000
  num_envs: 32
  batch_size: 16
  activation: relu
  normalize_observations: true
  discount: 0.92
  vtrace_lambda: 0.7
  entropy_cost: 0.001
  learning_rate: 3e-3
troupe/CartPoleNoVelocity-v1:
  steps: 300_000
  core: gru
  core_size: 32
  hidden_sizes: [32]
  normalize_observations: true
  num_envs: 32
  batch_size: 16
  discount: 0.98
  learning_rate: 5e-3
  learning_rate_schedule: linear
gymnax/*-MinAtar: &minatar
  steps: 10_000_000
  image_torso: flatten  # on a CPU, convolutions take several times as long
  hidden_sizes: [128, 64]
  activation: relu
  normalization: layer
  share_torso: true
  num_envs: 32
  batch_size: 16
  sequence_length: 32
  vtrace_lambda: 0.9
  entropy_cost: 0.005
  entropy_reward: 0.03
  optimizer: adamw
  weight_decay: 0.05
  learning_rate: 4e-3
  max_gradient_norm: 0.5
  normalize_observations: false
pgx/minatar-*: *minatar
ALE/*: &atari
  steps: 50_000_000
  eval_max_steps: 27_000
  hidden_sizes: [512]
  reward_clip: 1
  activation: relu
  normalize_rewards: false
  num_envs: 8
  batch_size: 32
  learning_rate: 6e-4
  max_gradient_norm: 40
  normalize_observations: false
'*NoFrameskip*': *atari
