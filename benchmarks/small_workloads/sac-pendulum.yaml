# One update for every step after the first 100.
agent: sac
env: Pendulum-v1
steps: 10_000
num_envs: 1
hidden_sizes: [64, 64]
normalization: none
n_step: 1
discount: 0.99
batch_size: 100
replay_size: 10_000
min_replay_size: 100
random_steps: 100
samples_per_insert: 100
updates_per_call: 20
learning_rate: 1e-3
temperature_learning_rate: 1e-3
initial_temperature: 0.5
learning_rate_schedule: constant
target_rate: 0.005
eval_every: 0
eval_episodes: 20
normalize_observations: false
normalize_rewards: false
