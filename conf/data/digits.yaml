# The 1,797 labelled handwritten digits that scikit-learn ships.
factory: pipeline.examples.digits.samples
label: digit
batch_size: 32
limit: null
