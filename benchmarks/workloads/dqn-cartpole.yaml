# 128 updates for every 256 steps, the first at step 1,024.
agent: dqn
env: CartPole-v1
steps: 50_176
num_envs: 1
hidden_sizes: [256, 256]
q_loss: q_learning
dueling: false
normalization: none
normalize_observations: false
average_decay: null
prioritized: false
n_step: 1
discount: 0.99
batch_size: 64
replay_size: 100_000
min_replay_size: 768
samples_per_insert: 32
updates_per_call: 128
target_period: 128
learning_rate: 2.3e-3
learning_rate_schedule: constant
max_gradient_norm: 10
epsilon_end: 0.04
exploration_fraction: 0.16
eval_every: 0
eval_episodes: 20
normalize_rewards: false
