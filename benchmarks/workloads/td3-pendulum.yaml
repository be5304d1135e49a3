# One update for every step after the first 1,000.
agent: td3
env: Pendulum-v1
steps: 6000
num_envs: 1
hidden_sizes: [256, 256]
n_step: 1
discount: 0.98
batch_size: 256
replay_size: 100_000
min_replay_size: 1000
random_steps: 1000
samples_per_insert: 256
updates_per_call: 20
learning_rate: 1e-3
learning_rate_schedule: constant
target_rate: 0.005
policy_delay: 2
exploration_noise: 0.1
eval_every: 0
eval_episodes: 20
normalization: none
normalize_observations: false
normalize_rewards: false
