"""Makes a `Subject` of a MODEL and its inputs. Start with `subject`, and then `models.load`.

- Which model? `specs` reads its spelling. `script` runs a file, with its `hooks` and `dynamic_shapes`.
  `hubs` builds a `pretrained` one, which may be `unfilled`. `hub_access` finds a revision, also offline.
  `hub_files` and `external_data` find ONNX files, in a `hub_repository`. `look_alikes` names a file that is
  something else, and `texts` deals with encodings.
- Which weights? `checkpoints` reads them, with `shards` and `inert_pickle`. `filling` loads them, after
  transformers' `conversions`.
- Which inputs? `inputs` makes `samples`, or a `stream` of them, from `data_files`, from `iterables` and their
  `batches`, or from `items`, which go through `media`, `shades` and `processors`. Texts may be `pairs` from
  `tables`, for `tokenizing`, and `prompting` shapes them. `pictures` go with a prompt, also from
  `picture_tables`. `onnx_inputs` and `prompts` supply those that nobody gave. `other_guesses` follow where a
  file refuses those. `trees` names the leaves of nested ones.
- How is the user's code run? Under a `guard`, and `quiet`. `failures` words its exceptions, `sources` says
  whose a file is, and `reading` notes what it read.
"""
