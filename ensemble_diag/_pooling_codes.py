"""The numbers by which kernels identify the built-in poolings.

Kernels compile these in and are recompiled when this file changes, so it is kept apart from `poolings`.
"""

NO_KERNEL, LOGIT_CODE, PROB_CODE, VOTE_CODE, JOINT_CODE = range(-1, 4)
