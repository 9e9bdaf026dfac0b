# Seeded random input, for structure and timing. It says nothing about accuracy.
# Use with: data=random 'data.shape=[3,224,224]'
factory: pipeline.data.random_input.random_input
shape: null       # the shape of one sample, or a mapping from input to shape. null: as the model states
dtype: null       # the type, or a mapping from input to type. null: as the model states, or float32
high: null        # integers are drawn below this. null: the model's vocabulary size, or 2
max_length: null  # the number of tokens, if the model takes any length. null: 128
samples: 256
batch_size: 8
limit: null
