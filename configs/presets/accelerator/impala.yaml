# The deep network and Atari settings of Espeholt et al. (2018), but with Adam for their RMSProp, and the actors of
# Cleanba's PPO. They play without sticky actions, which an id in -v5 has unless env_args set
# repeat_action_probability=0. Not measured with Troupe.
ALE/*: &atari
  steps: 50_000_000
  eval_max_steps: 27_000
  env_args: {terminal_on_life_loss: true}
  actors: 2
  replay: memory
  num_envs: 64
  sequence_length: 20
  batch_size: 32
  image_torso: resnet
  hidden_sizes: [256]
  activation: relu
  reward_clip: 1
  normalize_rewards: false
  entropy_cost: 0.01
  learning_rate: 6e-4
  max_gradient_norm: 40
  normalize_observations: false
'*NoFrameskip*': *atari
