# Your own samples. Use with: data=custom data.path=x.npz data.label=y
path: null        # an .npz or .npy file; the first axis counts samples
factory: null     # or the dotted path of a function that returns an iterable of batches
label: null       # the name or position of the labels, if there are any
batch_size: null  # null: 32 for a file, and a factory's own
limit: null       # most samples to read from each split
