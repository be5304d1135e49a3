CartPole-v1:
  steps: 50_000
  hidden_sizes: [64, 64]
  normalize_observations: true
  average_decay: 0.998
  replay_size: 1_000_000  # with these two, the rare failures are neither forgotten nor outnumbered
  prioritized: true
  priority_exponent: 0.5
  anneal_importance: false
  learning_rate: 2e-3
  learning_rate_schedule: linear
  n_step: 5
  target_period: 64
  dueling: true
  num_envs: 8
  epsilon_end: 0.15  # with less, a policy that drifts off the track rarely tries anything else
Acrobot-v1:
  steps: 100_000
  hidden_sizes: [64, 64]
  learning_rate: 1.5e-3
  learning_rate_schedule: linear
  dueling: true
  num_envs: 8
  epsilon_end: 0.02
LunarLander-v3:
  steps: 200_000
  hidden_sizes: [128, 128]
  batch_size: 128
  samples_per_insert: 48
  discount: 0.995
  n_step: 5
  huber_delta: 10
  target_period: 64
  learning_rate: 2e-3
  learning_rate_schedule: linear
  dueling: true
  num_envs: 8
bsuite/catch*:
  steps: 20_000
  hidden_sizes: [64, 64]
  num_envs: 8
  learning_rate: 2e-3
  learning_rate_schedule: linear
gymnax/*-MinAtar: &minatar
  steps: 1_000_000
  image_torso: flatten  # on a CPU, convolutions take several times as long
  hidden_sizes: [128, 64]
  num_envs: 16
  q_loss: double_categorical
  atoms: 21
  min_value: 0
  max_value: 20
  dueling: true
  prioritized: true
  noisy: true
  epsilon_start: 0
  epsilon_end: 0
  min_replay_size: 5000
  samples_per_insert: 8
  updates_per_call: 8
  target_period: 250
  learning_rate: 1e-3
  learning_rate_schedule: linear
pgx/minatar-*: *minatar
ALE/Pong-*: &pong
  steps: 450_000
  eval_max_steps: 27_000
  hidden_sizes: [256]
  num_envs: 8
  discount: 0.98
  n_step: 5
  normalize_observations: true
  per_pixel_statistics: true
  learning_rate: 4e-4
  learning_rate_schedule: linear
  replay_size: 100_000
  optimizer_epsilon: 1e-5
  average_decay: 0.999
  batch_size: 32
  prioritized: true
  anneal_importance: false
  min_replay_size: 5000
  samples_per_insert: 8
  updates_per_call: 16
  target_period: 250
  epsilon_end: 0.01
  exploration_fraction: 0.07
  dueling: true
PongNoFrameskip-*: *pong
ALE/*: &atari
  normalization: none
  steps: 10_000_000
  eval_max_steps: 27_000
  hidden_sizes: [512]
  reward_clip: 1
  num_envs: 4
  learning_rate: 1e-4
  optimizer_epsilon: 1.5e-4
  batch_size: 32
  replay_size: 1_000_000
  min_replay_size: 80_000
  samples_per_insert: 8
  updates_per_call: 8
  target_period: 2000
  epsilon_end: 0.01
  exploration_fraction: 0.1
  dueling: true
'*NoFrameskip*': *atari
