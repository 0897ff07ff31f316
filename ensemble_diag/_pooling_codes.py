"""What kernels know a pooling by. They compile these in, so the codes stand apart from the declarations."""

NO_KERNEL, LOGIT_CODE, PROB_CODE, VOTE_CODE, JOINT_CODE = range(-1, 4)
