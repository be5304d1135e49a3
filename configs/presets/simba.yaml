dm_control/cheetah-run:
  steps: 50_000
  env_args: {action_repeat: 2}
  num_envs: 2
  hidden_sizes: [96]
  policy_sizes: [96]
  critics: 1
  batch_size: 128
  samples_per_insert: 256
  learning_rate: 2e-3
  learning_rate_schedule: linear
  temperature_learning_rate: 1e-3
  discount: 0.97
  target_rate: 0.02
  random_steps: 2000
  min_replay_size: 2000
  normalize_rewards: false
