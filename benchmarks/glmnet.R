# Times glmnet on the problem that glmnet.py wrote to a folder, and writes the path back.
suppressMessages({library(glmnet); library(doParallel)})
args <- commandArgs(trailingOnly = TRUE)
file <- function(name) file.path(args[1], name)
read <- function(name) readBin(file(name), "double", file.size(file(name)) / 8)
family <- args[2]
alpha <- as.numeric(args[3])
control <- list(thresh = as.numeric(args[4]), fdev = 0, devmax = 1, maxit = 1e7)
registerDoParallel(as.integer(args[5]))

shape <- read("shape")
x <- if (file.exists(file("indptr"))) {
  sparseMatrix(i = read("indices"), p = read("indptr"), x = read("X"), dims = shape, index1 = FALSE)
} else {
  matrix(read("X"), shape[1], byrow = TRUE)
}
y <- matrix(read("y"), shape[1], byrow = TRUE)
options <- list(x = x, family = family, alpha = alpha, lambda = read("lams"),
                standardize = FALSE, control = control)
if (file.exists(file("offset"))) options$offset <- read("offset")
if (family == "gaussian") options$type.gaussian <- if (nrow(x) > ncol(x)) "covariance" else "naive"

# A list of paths: one for each target or class.
columns <- function(fit) {
  if (family != "multinomial") return(list(fit[c("a0", "beta")]))
  lapply(seq_along(fit$beta), function(k) list(a0 = fit$a0[k, ], beta = fit$beta[[k]]))
}

solve_all <- function(parallel) {
  if (file.exists(file("folds"))) {
    given <- list(y = drop(y), foldid = read("folds") + 1, parallel = parallel)
    return(columns(do.call(cv.glmnet, c(options, given))$glmnet.fit))
  }
  one <- function(y) columns(do.call(glmnet, c(options, list(y = y))))
  if (ncol(y) == 1 || family == "multinomial") return(one(drop(y)))
  mclapply(seq_len(ncol(y)), function(t) one(y[, t])[[1]], mc.cores = getDoParWorkers())
}

invisible(glmnet(matrix(rnorm(60), 20), rnorm(20)))  # loads its code before the clock starts
seconds <- system.time(fits <- solve_all(TRUE))[["elapsed"]]
# In a short run, loading the rest of it and forking may be most of the time.
for (parallel in if (seconds < 1.5 && file.exists(file("folds"))) c(TRUE, FALSE)) {
  seconds <- min(seconds, system.time(solve_all(parallel))[["elapsed"]])
}
paths <- lapply(head(fits, as.integer(args[6])), function(fit) rbind(fit$a0, as.matrix(fit$beta)))
writeBin(c(seconds, unlist(paths)), file("output"))
