agent: ppo
env: brax/ant
num_envs: 4096
sequence_length: 20
epochs: 4
minibatches: 32
hidden_sizes: [64, 64]
activation: silu
share_torso: false
discount: 0.97
learning_rate: 3e-4
entropy_cost: 0.01
max_kl: null
normalize_observations: true
normalize_rewards: false
gae_lambda: 0.95
