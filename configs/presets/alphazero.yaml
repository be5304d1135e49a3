pgx/tic_tac_toe:
  steps: 400_000
  hidden_sizes: [128, 128]
  simulations: 16
  sequence_length: 4
  epsilon: 0.3
  normalize_observations: false
  normalize_rewards: false
pgx/connect_four:
  steps: 6_000_000
  hidden_sizes: [256, 256, 256]
  epsilon: 0.15
  batch_size: 64
  replay_size: 32_768
  simulations: 16
  normalize_observations: false
  normalize_rewards: false
