# Your own samples. Use with: data=custom data.path=x.npz data.label=y
path: null        # .npz, .npy, .pt, .safetensors; a folder of images or audio; .txt, .csv, .tsv, .jsonl, .parquet
factory: null     # or the dotted path of a function that returns an iterable of batches
calibration_path: null  # other samples to calibrate and search on. All of `path` is then scored
label: null       # the name or position of the labels, if there are any
ignore_label: null  # one more label to skip, beside the negative ones. null: 255 in masks
batch_size: null  # null: 32 for a file, and a factory's own
limit: null       # most samples to read from each split
preprocess: null  # for images, text and audio. null: the model's own
image_size: null  # the shorter side or [height, width], for a Hugging Face image processor
classes: null     # the labels in the order of the model's outputs. null: the model's own
text: null        # the column that holds the text, or two for pairs
pairs: null       # apart or together. null: apart for a model that gives embeddings
prompt: null      # put before each text. null: an embedding model's default prompt
max_length: null  # cut or pad every text to this many tokens. For a language model, a window: 512
encoding: null    # of a text file, where it cannot be detected
header: null      # the line of a CSV file that names its columns, or false if there is none
inputs: null      # the arrays or columns that the model takes, in its order
items: null       # what a list in a .pt file holds: samples, batches or inputs
bit_depth: null   # of 16- or 32-bit images whose values use fewer bits
