# Cleanba's defaults (Huang et al., 2023). Cleanba plays with the full action set and no random no-ops at the start.
# Troupe has the game's own actions and up to 30 no-ops, unless env_args set full_action_space=true and noop_max=1.
# Not measured with Troupe.
ALE/*: &atari
  <<: &base  # The presets that name this were tuned on top of these values.
    normalize_observations: false
    initial_scale: 1.0
    gae_lambda: 0.95
    learning_rate_schedule: constant
  steps: 50_000_000
  eval_max_steps: 27_000
  actors: 2
  replay: memory
  num_envs: 64
  policy_lag: 1
  sequence_length: 128
  image_torso: resnet
  hidden_sizes: [256]
  activation: relu
  reward_clip: 1
  normalize_rewards: false
  epochs: 4
  minibatches: 4
  clip_range: 0.1
  entropy_cost: 0.01
  min_advantage_std: 0
  learning_rate: 2.5e-4
  learning_rate_schedule: linear
'*NoFrameskip*': *atari
# MuJoCo Playground 0.2's settings for Brax's trainer. Troupe scales rewards by their running deviation, has no tanh
# on actions, and gives policy and value the same widths. The Control Suite's have one layer less than the value there.
# Not measured with Troupe.
playground/Go1Joystick*:
  <<: *base
  steps: 200_000_000
  num_envs: 8192
  sequence_length: 20
  epochs: 4
  minibatches: 32
  hidden_sizes: [512, 256, 128]
  activation: silu
  normalize_observations: true
  value_keys: [privileged_state]
  discount: 0.97
  clip_range: 0.3
  entropy_cost: 0.01
  learning_rate: 3e-4
  max_gradient_norm: 1
playground/Cartpole*: &control_suite
  <<: *base
  steps: 60_000_000
  num_envs: 2048
  sequence_length: 480  # 16 unrolls of 30 steps make a batch there
  epochs: 16
  minibatches: 32
  hidden_sizes: [256, 256, 256, 256]
  activation: silu
  normalize_observations: true
  discount: 0.995
  clip_range: 0.3
  entropy_cost: 0.01
  learning_rate: 1e-3
  max_gradient_norm: null
playground/Cheetah*: *control_suite
playground/Hopper*: *control_suite
playground/Humanoid*: *control_suite
playground/Reacher*: *control_suite
playground/WalkerRun: {<<: *control_suite, steps: 100_000_000}
playground/Walker*: *control_suite
# The settings of Brax's training notebook, with the same differences. The notebook trains on `positional` physics.
# Troupe keeps the task's default, `generalized`, unless env_args set backend=positional. Not measured with Troupe.
brax/ant: &ant
  <<: *base
  steps: 50_000_000
  num_envs: 4096
  sequence_length: 80  # 16 unrolls of 5 steps
  epochs: 4
  minibatches: 32
  hidden_sizes: [256, 256, 256, 256]
  activation: silu
  normalize_observations: true
  discount: 0.97
  clip_range: 0.3
  entropy_cost: 0.01
  learning_rate: 3e-4
  max_gradient_norm: null
brax/inverted_pendulum: {<<: *ant, steps: 2_000_000, num_envs: 2048}
brax/inverted_double_pendulum: {<<: *ant, steps: 20_000_000, num_envs: 2048}
brax/humanoid: {<<: *ant, num_envs: 2048, sequence_length: 160, epochs: 8, entropy_cost: 0.001}
