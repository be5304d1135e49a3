# 8 updates for every 32 steps after the first 512.
agent: dqn
env: ALE/Pong-v5
steps: 3712
num_envs: 4
hidden_sizes: [512]
normalization: none
normalize_observations: false
per_pixel_statistics: false
average_decay: null
prioritized: false
discount: 0.99
q_loss: q_learning
dueling: false
n_step: 1
batch_size: 32
replay_size: 10_000
min_replay_size: 512
samples_per_insert: 8
updates_per_call: 8
target_period: 248
exploration_fraction: 0.1
learning_rate: 1e-4
learning_rate_schedule: constant
optimizer_epsilon: 1e-8
max_gradient_norm: 10
reward_clip: null  # Pong's rewards are 1 and -1
eval_episodes: 0
