data: {use: toy_signals}
model:
  audio: {use: transformer, in: audio, width: 8, layers: 1, heads: 2}
  face: {use: toy_normed, in: face}
  fused: {use: concat, in: [audio, face]}
  head: {use: mlp, in: fused, hidden: 16}
train:
  losses: [{use: bce, in: head}]
  epochs: 2
  batch_size: 32
  lr: 1e-2
