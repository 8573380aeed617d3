"""Every tuned threshold, with its reason. Errors are in standard deviations of the outputs."""

# Data

# A gap of this many typical intervals is missing data, and is not interpolated.
OUTAGE_INTERVAL_RATIO = 20
# An increment is a step if a neighbour is below this fraction of it.
STEP_NEIGHBOUR_RATIO = 0.05
# Variance of the increments over that of the signal. It is 2 for white noise.
WHITE_NOISE_RATIO = 1.6
# Cubics overshoot on intervals that are more uneven than this.
MAX_SPLINE_INTERVAL_RATIO, MAX_CAUSAL_CUBIC_INTERVAL_RATIO = 4, 2.5
# A discontinuity exceeds the differences around it, and rounding relative to the largest one.
DISCONTINUITY_RATIO, DISCONTINUITY_TOLERANCE = 10.0, 1e-5
# Relative to the function's magnitude, and below any solver's tolerance.
TABULATION_TOLERANCE = 1e-12
# Times that were printed with few digits still count as evenly spaced.
EVEN_INTERVAL_TOLERANCE = 0.01
# A default window covers most of a cycle and a few samples, but little of a record.
WINDOW_RADIANS, MIN_WINDOW_SAMPLE_COUNT, MIN_WINDOWS_PER_RECORD = 4, 5, 16
# Few records are long enough for a longer warm-up.
MAX_WARMUP_OBSERVATION_COUNT = 200
# Dense samples show the trend once the noise averages out: 10 samples, and 10 per 1% of noise.
ENCODER_SAMPLE_COUNT, ENCODER_NOISE_SCALE = 10, 0.01
# Above this normalised variogram, samples are effectively uncorrelated.
VARIOGRAM_SILL = 0.9
# In widths of the training range, for 5% of an input or for any sample. Heavy tails reach neither.
RANGE_MARGIN, MIN_OUTSIDE_FRACTION, MAX_RANGE_MARGIN = 0.75, 0.05, 30.0
# In widths of the other values' range. A closer value may be a measurement.
SENTINEL_MARGIN = 3
# Sample interval over that of training: resampling explains the first, sparse samples the others.
MAX_INTERVAL_RATIO, SPARSE_OUTPUT_RATIO, SPARSE_TIME_RATIO = 20.0, 100, 300
# Jitter moves the ratio of two time units by up to this fraction.
UNIT_RATIO_TOLERANCE = 0.03
# A signal that varies more within one training interval is not merely oversampled.
MAX_SUBSAMPLE_STD = 0.3
# A wider default network overfits fewer observations.
LARGE_OBSERVATION_COUNT, SMALL_WIDTH, LARGE_WIDTH = 5000, 6, 12
# Each order adds a state for every channel, so only few channels get the high default.
LOW_ORDER, HIGH_ORDER, MAX_DEFAULT_ORDER, MAX_HIGH_ORDER_CHANNEL_COUNT = 4, 6, 10, 4
# More default taps make a TDNN too large, and more feedback taps make it unstable.
MAX_DEFAULT_LAG_COUNT, MAX_DEFAULT_FEEDBACK_LAG_COUNT = 64, 6
# The data identifies the linear part of a neural model well, so it needs little weight decay.
LINEAR_WEIGHT_DECAY = 0.01


# Equations and their terms

# Samples that search a function for switches if it is not known to be piecewise monotonic.
SWITCH_SAMPLE_COUNT = 2**14
# Data identifies only the first few Legendre coefficients of an initial history.
ESTIMATED_HISTORY_ORDER = 8
# To differentiate by a lag, a jump becomes a ramp over a negligible fraction of its interval.
RAMP_FRACTION = 1e-7
# A history has a kink at the start, so its Legendre series cannot reach a solver's reltol.
HISTORY_TOLERANCE = 1e-3
# Dropping a quarter of the coefficients estimates the truncation error.
HISTORY_ORDER_FACTOR = 0.75
# Below this fraction of the outputs' variance, correlated residuals are only solver error.
NEGLIGIBLE_LOSS_FRACTION = 1e-5


# Latent ODE and WaveNet models

# The default span's observation times and radians. Longer segments are hard to optimise.
MAX_SPAN_TIME_COUNT, MAX_SPAN_RADIANS = 128, 16
# Doubling dilations then cover 256 samples, and further layers mostly add cost.
MAX_DEFAULT_LAYER_COUNT = 8
# Relative to the whole past, so that a quiet window does not amplify its noise.
MIN_ROLLING_STD_RATIO = 0.05
# Nonzero for the division, and small so that a constant record stays constant.
CONSTANT_SIGNAL_STD = 1e-9
# One scaling serves records whose standard deviations are within this ratio.
MAX_RECORD_STD_RATIO = 3
# Quasi-random draws of the initial state, and sample paths, that resolve the 5% quantile.
LATENT_DRAW_COUNT, WAVENET_PATH_COUNT = 128, 256
# A TDNN without a warm-up settles in rounds of this many windows, so slow modes need few rounds.
SETTLING_WINDOW_COUNT, MAX_SETTLING_ROUND_COUNT = 200, 100
# Settling ends when the change stops shrinking, or is negligible.
SETTLING_RATE, SETTLING_TOLERANCE = 0.99, 1e-8


# Engines

# Every request gets this long, so that a fit with a tiny budget still evaluates its first iterate.
MIN_REQUEST_TIMEOUT_SECONDS = 0.5
# Polling this long before blocking avoids a wake-up, which takes longer than a small request.
BUSY_WAIT_SECONDS = 2e-4
# Loading the compiled Julia package is faster than this, so a longer start is a compilation.
COMPILE_NOTICE_SECONDS = 3.0
# Up to this length, copying a request's buffers into one is cheaper than a write call for each.
MAX_JOINED_BUFFER_LENGTH = 2**16
# A longer fixed-step solve takes many minutes, and almost always comes from a wrong time unit.
MAX_STEP_COUNT = 2_000_000_000
# For solvers that require error control. It is far below the noise of standardised data.
DEFAULT_SOLVER_TOLERANCE = 1e-6
# Adaptive step attempts between two samples. More indicate stiffness or a singularity.
DEFAULT_MAXITERS = 100_000
# For solvers without an entry in `STABILITY_LIMITS`: those of TRBDF2 and of Heun.
DEFAULT_STIFF_STABILITY_LIMIT, DEFAULT_EXPLICIT_STABILITY_LIMIT = 10.0, 4.0


# Optimisers

# Iteration limits for one stage.
ITERATIONS = frozendict(lm=100, adam=500, bfgs=500, lbfgs=500)
# Above this size an iteration of Levenberg-Marquardt costs more than it gains.
MAX_LM_PARAMETER_COUNT = 2500
# A dense Hessian of this size takes 512 MB.
MAX_DENSE_PARAMETER_COUNT = 8000
# Damping relative to the Hessian's mean diagonal. Near a minimum a step needs almost none.
INITIAL_DAMPING, NEAR_MINIMUM_DAMPING = 1e-2, 1e-6
# The relative gain for each step below which a stage ends. Estimates need more digits than weights.
STAGE_TOLERANCE, ESTIMATE_TOLERANCE = 1e-3, 1e-5
# The gain is averaged over this many steps, since single steps can be short.
STALL_ITERATION_COUNT = 5
# One unstable segment must not dominate Adam's running averages for a thousand steps.
GRADIENT_CLIP_RATIO = 10
# Saving more often would slow a fit, and less often would lose more work.
CHECKPOINT_INTERVAL_SECONDS = 5.0

# Simulation

# An output this far from its training mean has diverged.
DIVERGENCE_LIMIT = 1e6
# Time bases jitter. Without slack, a slightly longer interval would take two steps.
STEP_SLACK = 1.02
# Halving the step may change the outputs by this fraction of the residuals, which adds 2% to them.
STEP_ERROR_FRACTION = 0.2
# The same for a latent ODE, as a fraction of its noise, since its likelihood is more sensitive.
LATENT_STEP_ERROR_FRACTION = 0.05
# Step errors below these are rounding errors of the precision.
MIN_STEP_TOLERANCES = frozendict(float64=1e-6, float32=1e-4)
# The error estimate is only asymptotic, so one refinement divides the step by at most this.
MAX_STEP_DIVISOR = 8
# Limits on the refinements of a simulation, and on the total divisor in training, bound the cost.
MAX_REFINEMENT_COUNT, MAX_TRAINING_STEP_DIVISOR = 6, 64
# Pieces of each record, and training segments, that are solved again to check the step.
CHECKED_PIECE_COUNT, CHECKED_SEGMENT_COUNT = 32, 128
# A memory that starts from a constant has forgotten it after about this many windows.
LEAD_WINDOW_COUNT = 1.5
# An equilibrium's residuals, relative to their terms. A model's own error is far larger.
EQUILIBRIUM_TOLERANCE = 1e-6
# Random starts for an equilibrium, since Newton's method can stall where `tanh` saturates.
EQUILIBRIUM_RESTART_COUNT = 8

# Multiple shooting

# Segments that fill the vector lanes of two threads, and the overlap that may be used to get them.
MIN_SEGMENT_COUNT, MAX_SEGMENT_OVERLAP = 32, 4
# Above this many nodes the cost of overlap matters, so half as many segments suffice.
SMALL_GRID_NODE_COUNT = 1500
# Rounding in the time base must not move a segment's boundary. It is in sample intervals.
BOUNDARY_TOLERANCE = 0.01
# Fitting `k` parameters to `n` residuals adds `k / n` to the expected squared error. Each pair is
# the residuals for each parameter, and their minimum total.
EARLY_STAGE_RESIDUALS, FINAL_STAGE_RESIDUALS = (40, 8000), (2000, 200_000)
# Short segments span about a cycle, in radians, and long ones several of those.
SHORT_SEGMENT_RADIANS, LONG_SEGMENT_RATIO = 6, 7
# A record should hold this many short segments, and is long if it holds the second number.
MIN_SHORT_SEGMENT_COUNT, LONG_RECORD_SEGMENT_COUNT = 24, 200
# Samples closer than this many radians add cost to a model search, and little information.
SEARCH_SAMPLE_RADIANS = 0.02
# Each segment stores its own past, so long windows limit the number of short segments.
MAX_CONTEXT_VALUES = 2**23
# Levenberg-Marquardt's iterations between updates of the penalty, which follows the residuals down.
LM_ROUND_FRACTIONS = (0.15, 0.25, 0.6)
# Learned windows change the measured starts, so those are updated more often.
LEARNED_WINDOW_ROUND_FRACTIONS = (0.05, 0.05, 0.1, 0.1, 0.2, 0.2, 0.3)
# Parameters and initial states are optimised in turn, while the states gain this fraction.
MIN_ROUND_GAIN, MAX_EXTRA_ROUND_COUNT = 0.02, 12
# A free run drifts if its error is this multiple of the segments'. Longer segments then follow.
DRIFT_RATIO, MAX_EXTRA_STAGE_COUNT = 1.3, 2
# A squared error of twice the variance gives no useful gradient, so a shorter stage comes first.
MAX_STAGE_START_ERROR = 2.0
# A model predicts if its error is below the first. Above the second, it barely beats the mean.
PREDICTIVE_ERROR, UNPREDICTIVE_ERROR = 0.5, 0.7
# Long segments are unpredictable if their error exceeds a floor and a multiple of the short ones'.
HORIZON_TESTS = ((0.5, 1.5), (0.2, 8))
# The share of the iterations for each pass of a stage. Later passes are on more data, and start
# near the minimum.
PASS_ITERATION_FRACTIONS = (1.0, 0.5, 0.05)
# Weights beyond this size are penalised by their logarithm.
LARGE_WEIGHT = 3.0
# A mean squared error above this is mostly model error, and must not raise the weight decay.
MAX_NOISE_VARIANCE = 0.01
# Beyond this lag-one correlation, the effective sample size would be mostly estimation noise.
MAX_RESIDUAL_CORRELATION = 0.95
# Starts for each input of the encoder in its final refit, on a short and on a long record.
ENCODER_START_COUNTS = (12, 40)

# Initial states of training records

# Limits on the prior's principal components, and on the contexts to compute them from.
MAX_PRIOR_DIMENSION, MAX_PRIOR_CONTEXT_COUNT = 64, 512
# The prior is wider than the sample, since a record often starts from an unusual state.
PRIOR_INFLATION = 3.0
# In prior standard deviations. It is well above single-precision and solver errors.
FINITE_DIFFERENCE_STEP = 1e-3
# Rest is rejected if its mean squared residual exceeds that of all segments by this factor.
MAX_REST_ERROR_RATIO = 2.0
# Bounds the memory of one batch of simulations.
MAX_BATCH_VALUES = 2**22

# Outliers

# In robust standard deviations. Gaussian noise exceeds it once in two million samples.
OUTLIER_THRESHOLD = 5.0
# Samples on each side that give the local residual scale. It is also the longest outlier run.
OUTLIER_NEIGHBOR_COUNT = 8
# A residual below this fraction of the predictions' standard deviation hardly biases a fit.
MIN_OUTLIER_RESIDUAL = 0.1
# Outliers that cause less than this fraction of an output's squared error are not worth a refit.
MIN_OUTLIER_LOSS_FRACTION = 0.2
# Each refit uncovers the outliers that larger ones masked.
MAX_OUTLIER_REFIT_COUNT = 5

# Linear starts

# An output direction with less than this share of the largest gain gets a state of its own.
MIN_OUTPUT_RANK_RATIO = 0.02
# A memory passes about one radian of delay for each polynomial, and the signals' bandwidth is a few
# times their characteristic frequency. The stable step falls with the square of the order.
DEAD_TIME_ORDER_PER_RADIAN, MAX_DEAD_TIME_ORDER = 4.0, 40
# The nodes of the encoder's regression, which is enough for a few hundred regressors.
MAX_ENCODER_NODE_COUNT = 8000
# A shorter encoder window is kept if its error is within this factor of the least, or below this
# fraction of the model's validation error.
ENCODER_ERROR_SLACK, MAX_ENCODER_ERROR_RATIO = 1.2, 0.2
# Neighbouring contexts are correlated, so each fitted weight counts as this many.
RIDGE_FREEDOM_FACTOR = 2.0
# Larger candidates are not trained, since an iteration costs the square of the parameter count.
MAX_LINEAR_START_PARAMETER_COUNT, MAX_RANDOM_START_PARAMETER_COUNT = 450, 700
# The fastest pole of a linear start turns by at most this angle in a step. A longer step would damp
# it, so that training could not see it become unstable.
MAX_STEP_RADIANS = 1.5

# Model selection and ensembles

# Fewer observations leave too few for validation.
MIN_SELECTION_OBSERVATION_COUNT = 40
# Each fold's validation range, and the multiple of the best score that continues after it.
FOLDS = (((0.75, 1.0), 3.0), ((0.25, 0.5), 1.8), ((0.5, 0.75), 1.25))
# Akaike's correction grows without bound as this ratio nears one, so it is limited to 2.
MAX_LEAKAGE = 0.6
# At most this many candidates continue after each fold, if a fold takes more than a few seconds.
MAX_SURVIVOR_COUNTS = (5, 3, 3)
# A candidate that is this much worse than the untrained linear estimate is not worth more folds.
MAX_SCORES_OVER_LINEAR = (1.5, 1.1, 1.1)
# Larger errors say only that a run has failed, so they are clipped.
MAX_VALIDATION_ERROR = 2.0
# Scores grow with this power of the parameter count, so that the smaller model wins a near tie.
SIZE_PENALTY_EXPONENT = 0.05
# The fraction of a time budget that model selection may take.
SELECTION_TIME_FRACTION = 0.4
# Restarts are useless if the folds' models agree to this fraction of their error.
MIN_DISAGREEMENT_FRACTION = 0.15
# The arithmetic that restarts may take, which is a few seconds' worth, and their limit.
RESTART_WORK, MAX_RESTART_COUNT = 3e10, 13
# A member with this multiple of the best one's error is in a poor local minimum.
MAX_MEMBER_ERROR_RATIO = 2.5
# A free run with this error has left the data, even if it is finite.
MAX_FREE_RUN_ERROR = 10
# The angle by which inputs are mixed with a copy from another time. It stays near the data.
INPUT_PERTURBATION = 0.3
# Multiples of the weight decay to try while every member diverges.
RETRY_DECAY_FACTORS = (10, 100, 1000)
# Precisions of a TDNN's prior. The loose one suits clean data, and the firm one noisy data.
TDNN_DECAY_FACTORS = (0.5, 5.0)

# Estimation of equations

# Without an abstol, a state's is reltol times a fraction of its largest magnitude so far. A memory
# needs less accuracy, and a state that can regrow from any value needs it all.
PEAK_FRACTION, MEMORY_PEAK_FRACTION, PROPORTIONAL_PEAK_FRACTION = 1e-3, 0.1, 1e-40
# The adaptive steps that a record's intervals share, where that gives each more than maxiters.
STEP_BUDGET = 10_000_000
# The default warm-up, which determines a few initial states well beyond the noise.
EQUATIONS_WARMUP = 50
# A growing horizon starts within the first cycle of most oscillations.
FIRST_HORIZON_SAMPLE_COUNT = 12
# A large data set is first fitted on one part in this many.
SUBSAMPLE_DIVISOR = 16
# Rounds for learned terms, whose penalty follows the residuals.
TERM_ROUND_FRACTIONS = (0.1, 0.2, 0.3, 0.4)
# MacKay's iteration converges linearly, and its result needs few digits.
SMOOTHING_ITERATION_COUNT = 12
# No output's noise counts as less than this fraction of another's, so an exact one can't dominate.
MIN_NOISE_RATIO = 1e-4
# The level of the F-test by which a warm-up rejects the known initial states.
KNOWN_STATE_SIGNIFICANCE = 1e-4

# Training of latent ODEs and WaveNets

# Multiples of Adam's default iterations. The loss is stochastic, so it needs more.
LATENT_ITERATION_FACTOR, WAVENET_ITERATION_FACTOR = 3, 2
# The odds that a segment starts with an empty past, so that the prior also learns new records.
EMPTY_PAST_ODDS = 0.2
# The fraction of segments that end early, so that the encoder also sees short records.
SHORTENED_FRACTION = 0.5
# Segments on which iterates are compared, which costs about as much as the steps between them.
LATENT_EVALUATION_COUNT, WAVENET_EVALUATION_COUNT = 512, 256
# That sample cannot rank iterates within this ratio, so the later one is kept.
WAVENET_LOSS_SLACK = 1.05
# The default weight decay, over the noise variance for each observation.
LATENT_WEIGHT_DECAY_SCALE = 30.0
# The posterior only approximates what the rest implies, so it needs this fraction of the decay.
POSTERIOR_DECAY_FRACTION = 0.02
# The search for a posterior mode ends at steps of this many posterior standard deviations.
POSTERIOR_TOLERANCE, MAX_POSTERIOR_ITERATIONS = 0.02, 20
