# The Atari settings of Gallici et al. (2024), but with Adam for their RAdam, no layer norm between convolutions, and
# their 128 environments on two threads, one batch behind. They play without sticky actions, which an id in -v5 has
# unless env_args set repeat_action_probability=0. Not measured with Troupe.
ALE/*: &atari
  steps: 50_000_000
  eval_max_steps: 27_000
  env_args: {terminal_on_life_loss: true}
  actors: 2
  replay: memory
  num_envs: 64
  policy_lag: 1
  sequence_length: 32
  hidden_sizes: [512]
  reward_clip: 1
  epochs: 2
  minibatches: 32
  trace_decay: 0.65
  epsilon_end: 0.001
  exploration_fraction: 0.1
  learning_rate: 2.5e-4
  learning_rate_schedule: constant
  normalize_observations: false
  normalize_rewards: false
'*NoFrameskip*': *atari
