# Lowers torch models to .pte programs, and runs them with XNNPACK. It needs quantscope[executorch].
name: executorch
batch_size: 1     # the one that programs are made for
max_length: null  # of an axis that varies in the data. null: twice the longest, and at least 512
