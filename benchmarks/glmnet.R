# Times glmnet on the problem that external.py wrote to a folder, and writes the path back.
suppressMessages({library(glmnet); library(doParallel)})
args <- commandArgs(trailingOnly = TRUE)
file <- function(name) file.path(args[1], name)
read <- function(name) {
  if (file.exists(file(name))) readBin(file(name), "double", file.size(file(name)) / 8)
}
family <- args[2]
is_joint <- family %in% c("multinomial", "cox")  # the columns of y make one target
alpha <- as.numeric(args[3])
registerDoParallel(as.integer(args[4]))

shape <- read("shape")
x <- if (file.exists(file("indptr"))) {
  sparseMatrix(i = read("indices"), p = read("indptr"), x = read("X"), dims = shape, index1 = FALSE)
} else {
  matrix(read("X"), shape[1], byrow = TRUE)
}
y <- matrix(read("y"), shape[1], byrow = TRUE)
if (family == "cox") y <- survival::Surv(y[, 1], y[, 2])
lams <- read("lams")
folds <- read("folds")
offset <- read("offset")
# Given its λ, glmnet fits them all with its default limits. A tight threshold needs more passes.
control <- if (is.null(read("tol"))) list() else list(thresh = read("tol"), maxit = 1e7)
updates <- if (nrow(x) > ncol(x)) "covariance" else "naive"

fit_with <- function(method, x, y, lams, ...) {
  method(x, y, family = family, alpha = alpha, lambda = lams, offset = offset, standardize = FALSE,
         type.gaussian = updates, control = control, cox.ties = "breslow", ...)
}

# A list of paths: one for each target or class.
columns <- function(fit) {
  if (family == "cox") fit$a0 <- 0 * fit$lambda
  if (family != "multinomial") return(list(fit[c("a0", "beta")]))
  lapply(seq_along(fit$beta), function(k) list(a0 = fit$a0[k, ], beta = fit$beta[[k]]))
}

solve_all <- function(x, y, lams, parallel) {
  if (!is.null(folds)) {
    cv <- fit_with(cv.glmnet, x, drop(y), lams, foldid = folds + 1, parallel = parallel)
    return(columns(cv$glmnet.fit))
  }
  one <- function(y) columns(fit_with(glmnet, x, y, lams))
  if (ncol(y) == 1 || is_joint) return(one(drop(y)))
  mclapply(seq_len(ncol(y)), function(t) one(y[, t])[[1]], mc.cores = getDoParWorkers())
}

# The same calls on a sliver of the problem load its code here, where forked workers inherit it.
few_targets <- if (is_joint) y else y[, 1, drop = FALSE]
for (parallel in c(FALSE, TRUE)) solve_all(x[, 1:10], few_targets, lams[1:2], parallel)
seconds <- system.time(fits <- solve_all(x, y, lams, TRUE))[["elapsed"]]
# In a short run, forking may cost more than it saves.
if (seconds < 1.5 && !is.null(folds)) {
  seconds <- min(seconds, system.time(solve_all(x, y, lams, FALSE))[["elapsed"]])
}
if (any(sapply(fits, function(fit) length(fit$a0)) < length(lams))) {
  stop("glmnet stopped before the end of the path")
}
paths <- lapply(head(fits, as.integer(args[5])), function(fit) rbind(fit$a0, as.matrix(fit$beta)))
writeBin(c(seconds, unlist(paths)), file("output"))
