# Lowers torch models to .pte programs, and runs them with XNNPACK. It needs quantscope[executorch].
name: executorch
# The only batch size that programs take. All models of a run are fed and timed at this size.
# A .pte file, or a graph with a fixed batch size, keeps its own.
batch_size: 1
# The upper bound of any other axis that varies. Memory is planned for it, and longer inputs are
# refused. null: twice the longest in the data, and at least 512.
max_length: null
