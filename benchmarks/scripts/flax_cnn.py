"""A convolutional classifier in Flax NNX, on noisy 28 by 28 images of ten patterns."""

import numpy as np
import optax
from flax import nnx

rng = np.random.default_rng(0)
patterns = np.kron(rng.random((10, 7, 7)), np.ones((4, 4)))
labels = rng.integers(10, size=256)
images = (patterns[labels] + rng.normal(0, 0.5, (len(labels), 28, 28)))[..., None].astype(np.float32)


class CNN(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Conv(1, 32, kernel_size=(3, 3), rngs=rngs)
        self.second = nnx.Conv(32, 64, kernel_size=(3, 3), rngs=rngs)
        self.hidden = nnx.Linear(7 * 7 * 64, 256, rngs=rngs)
        self.output = nnx.Linear(256, 10, rngs=rngs)

    def __call__(self, x):
        for convolution in (self.first, self.second):
            x = nnx.avg_pool(nnx.relu(convolution(x)), window_shape=(2, 2), strides=(2, 2))
        return self.output(nnx.relu(self.hidden(x.reshape(len(x), -1))))


model = CNN(nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.adamw(2e-4), wrt=nnx.Param)
metrics = nnx.MultiMetric(accuracy=nnx.metrics.Accuracy(), loss=nnx.metrics.Average("loss"))


def cross_entropy(model, images, labels):
    logits = model(images)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), logits


@nnx.jit
def step(model, optimizer, metrics, images, labels):
    (loss, logits), gradient = nnx.value_and_grad(cross_entropy, has_aux=True)(model, images, labels)
    metrics.update(loss=loss, logits=logits, labels=labels)
    optimizer.update(model, gradient)


for epoch in range(6):
    for rows in rng.permutation(len(labels)).reshape(-1, 32):
        step(model, optimizer, metrics, images[rows], labels[rows])
    scores = metrics.compute()
    metrics.reset()
    print(f"epoch {epoch}, accuracy {scores['accuracy']:.2f}, loss {scores['loss']:.4f}")
