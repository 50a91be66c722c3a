data:
  use: table
  path: rows.csv
  label: [colour, price]
  parents: null
  text: {text: title}
  image: {image: 'images/{id}.png'}
  clip: {}
  numbers: [size]
  categories:
    shop: [north, south]
  id: null
  split: null
  group: null
  test: 0.2
  valid: 0.0
  seed: 0
  sheet: null
external: {}
folds: 2
train_folds: all
train_on_valid: false
seed: 0
precision: float32
micro_batch: null
skip_bad_rows: false
metrics: []
trackers: []
model:
  text:
    use: hf_text
    in: [data.text]
    frozen: true
    pretrained: bert
    architecture: null
    max_length: null
    layers: null
    frozen_layers: 0
    dropout: null
    sentence_case: false
  fused:
    use: concat
    in: [text, data.numbers, data.categories]
    pool: mean
  head:
    use: mlp
    in: [fused]
    hidden: 8
    dropout: 0.1
    batch_norm: true
    input_dropout: 0.0
    labels: null
output: null
stages:
  train:
    losses:
    - use: supervised
      in: [head]
      weight: 1.0
      numbers: mse
      class_weights: null
    before: null
    add_rows: null
    learn: null
    copy: {}
    epochs: 3
    batch_size: 32
    lr: 0.05
    warmup: 0.0
    weight_decay: 0.01
    clip_norm: null
    select: loss
    patience: null
combine:
  calibrated:
    use: calibrate
    in: [model]
    slope: true
standardise: true
