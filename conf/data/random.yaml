# Seeded random input, for structure and timing. It says nothing about accuracy.
# Use with: data=random 'data.shape=[3,224,224]'
factory: pipeline.data.random_input.random_input
shape: null       # of one sample, or a mapping of them by input. null: as the model states
dtype: null       # likewise; else float32
high: null        # integers are drawn below this. null: the model's vocabulary, else 2
max_length: null  # of token inputs whose length the model leaves open. null: 128
samples: 256
batch_size: 8
limit: null
