// The numbers that steer `Newton`. None bears on what is proved, only on how soon.
#pragma once

namespace jaxreg::rules {

// Damping, as a share of a typical curvature, is added to each row's.
constexpr double kFirstDamping = 1e-6;      // lets a loss that is flat on most rows be factored
constexpr double kLeastDamping = 1e-14;     // just above the rounding of a pivot
constexpr double kMostFlatDamping = 1e-2;   // more would hide the few rows that curve
constexpr double kLeastHardDamping = 1e-4;  // less would not shorten a step that overshot
constexpr double kMostDamping = 1e12;       // the step is then one of gradient descent
constexpr double kDampingFall = 0.03;       // after a whole step: fast, to be Newton's again soon
constexpr double kDampingRise = 10;         // after a short one
constexpr double kShortStep = 1e-3;         // a length that shows the model to be poor
constexpr double kShortestCounted = 1e-6;   // bounds the rise that one step can cause
constexpr double kVanishingStep = 1e-9;     // a length that calls for damping where there was none

// A round is judged by the share of the worst violation that it leaves.
constexpr double kGaining = 0.8;  // of the least so far; with more, the round was idle
constexpr double kSlow = 0.3;     // of the last; Newton's method on a settled support does better
constexpr int kMostIdle = 2;      // rounds before it turns careful; and then twice as many
constexpr int kMostRoughMisses = 3;  // poor rounds in a row, before a rounded X is given up
constexpr double kAboveNoise = 100;  // times the rounding; a secant pair below that is mostly error
constexpr int kEscapes = 4;          // long moves in a row on a flat objective: it has no minimizer

// A Hessian is renewed once the rounds that it has wasted cost as much as a new one.
constexpr int kRoundsPerStep = 50;      // at most, so that max_steps bounds the work
constexpr double kWastePerRound = 0.5;  // a new one would save about half of the rounds
constexpr double kSharedPatience = 8;   // more rounds, since a shared one is never exact
constexpr double kLossCost = 40;        // of one row, in multiply-adds
constexpr double kGatherCost = 20;      // of one entry, on its way into a product of matrices
constexpr double kRoundOverhead = 2e4;
constexpr double kLooseTol = 1e-6;     // ends after few rounds, so each had better be a true step
constexpr double kCheapHessian = 1e6;  // multiply-adds, well under a millisecond

// With fewer rows than this for each working entry, a round on the trend only churns the support.
constexpr double kRowsForTrend = 8;

// On tall X, products with the true Hessian correct a step that an old one gave.
constexpr double kWastePerProduct = 0.15;  // in rounds
constexpr double kFirstGain = 0.05;        // the share of a violation that one is expected to leave
constexpr double kBestGain = 1e-3;  // at least, or one lucky correction would end all later ones
constexpr int kMostProducts = 12;   // in one round

// The share of the violations that a round by descent may leave.
constexpr double kMostLeft = 0.3;          // or the round would count as slow
constexpr double kAimBelowTol = 0.4;       // so that the last round is not just short
constexpr double kAimBelowNoise = 16;      // beyond that, digits are wasted
constexpr double kLeftUnsettled = 0.1;     // while the support changes, the model is trusted little
constexpr double kLeftSoftmax = 1e-3;      // at least: its curvature drifts, and products are dear
constexpr double kLeftPerResidual = 3;     // which makes the convergence quadratic
constexpr double kLeastLeft = 1e-5;        // what products in float32 can reach
constexpr double kLeftQuadratic = 1e-3;    // at most, on a settled support
constexpr double kLeftCurved = 1e-2;       // the same, where the penalty curves too
constexpr double kLeftInLane = 1e-2;       // at most: such a step settles its own support
constexpr double kFactorPerDescent = 500;  // the support whose factor costs about one failed solve

// Under a loss with a kink.
constexpr double kSolvedEnvelope = 1e-2;  // the KKT residual at which an envelope may move
constexpr double kNarrowingGap = 0.9;     // the share of the rows' gap left that counts as progress
constexpr double kNearZero = 1e3;         // times tol, of the objective: an entry that may be a 0
constexpr int kMostZeroings = 6;          // attempts to make those exact

}  // namespace jaxreg::rules
