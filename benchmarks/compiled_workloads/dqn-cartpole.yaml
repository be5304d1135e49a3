# Four updates after each step of the 16 environments. No error reaches huber_delta, so the loss is Rejax's square.
agent: dqn
env: gymnax/CartPole-v1
steps: 262_144
num_envs: 16
hidden_sizes: [64, 64]
activation: relu
q_loss: double
huber_delta: 1e6
dueling: false
n_step: 1
discount: 0.99
batch_size: 64
replay_size: 10_000
min_replay_size: 1024
samples_per_insert: 16
updates_per_call: 4
target_period: 256
learning_rate: 5e-4
learning_rate_schedule: constant
max_gradient_norm: 10
epsilon_start: 1
epsilon_end: 0.05
exploration_fraction: 0.1
eval_every: 0
eval_episodes: 20
