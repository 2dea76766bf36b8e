# Times quantreg's lasso along a path, on the problem that external.py wrote to a folder.
suppressMessages(library(quantreg))
arguments <- commandArgs(trailingOnly = TRUE)
in_folder <- function(name) file.path(arguments[1], name)
numbers <- function(name) readBin(in_folder(name), "double", file.size(in_folder(name)) / 8)

y <- numbers("y")
design <- cbind(1, matrix(numbers("X"), nrow = length(y), byrow = TRUE))
is_penalized <- seq_len(ncol(design)) > 1
# Its loss is a sum, and its penalty is half of lambda times the L1 norm.
solve <- function(lam) {
  strengths <- 2 * length(y) * lam * is_penalized
  rq.fit.lasso(design, y, tau = as.numeric(arguments[2]), lambda = strengths)$coefficients
}
lams <- numbers("lams")
clock <- system.time(path <- vapply(lams, solve, numeric(ncol(design))))
writeBin(c(clock[["elapsed"]], path), in_folder("output"))
