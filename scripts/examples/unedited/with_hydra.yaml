epochs: 5
model: {width: 32}
data: {batch_size: 64}
optim: {lr: 0.1, accumulate: 1}
