# The optimiser, replay and exploration of Hessel et al. (2018) without noisy layers, and with 32 environments for their
# one. There is an update for every four steps, as there. They play without sticky actions, which an id in -v5 has
# unless env_args set repeat_action_probability=0. They also learn a distribution of returns. Not measured with Troupe.
ALE/*: &atari
  steps: 50_000_000
  eval_max_steps: 27_000
  env_args: {terminal_on_life_loss: true}
  actors: 2
  replay: memory
  num_envs: 16
  normalization: none
  hidden_sizes: [512]
  dueling: true
  reward_clip: 1
  n_step: 3
  batch_size: 32
  samples_per_insert: 8
  updates_per_call: 128  # those of one round
  replay_size: 1_000_000
  min_replay_size: 20_000
  prioritized: true
  priority_exponent: 0.5
  target_period: 2000
  epsilon_end: 0.01
  exploration_fraction: 0.00125  # 250,000 frames
  learning_rate: 6.25e-5
  optimizer_epsilon: 1.5e-4
  normalize_observations: false
  learning_rate_schedule: constant
  normalize_rewards: false
  munchausen_temperature: 0.03
  min_value: -100.0
  max_value: 100.0
'*NoFrameskip*': *atari
