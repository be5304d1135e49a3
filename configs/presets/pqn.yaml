CartPole-v1:
  steps: 400_000
  hidden_sizes: [64, 64]
  trace_decay: 0.95
  epsilon_end: 0.2
gymnax/*-MinAtar: &minatar
  steps: 10_000_000
  num_envs: 128
  image_torso: flatten  # on a CPU, convolutions take several times as long
  hidden_sizes: [128, 64]
  epochs: 2
  minibatches: 8
  learning_rate: 2e-3
  exploration_fraction: 0.1
  normalize_observations: false
  normalize_rewards: false
pgx/minatar-*: *minatar
jaxmarl/MPE_*:
  steps: 3_200_000
  num_envs: 128
  sequence_length: 26
  hidden_sizes: [64, 64]
  epochs: 2
  minibatches: 8
  discount: 0.9
  trace_decay: 0.7
  learning_rate: 3e-3
  normalize_observations: false
  normalize_rewards: false
