# Times mgcv on the additive model that external.py wrote to a folder.
# Plain gam has its default thin plate splines. The others have the same splines as jaxreg.
suppressMessages(library(mgcv))
arguments <- commandArgs(trailingOnly = TRUE)
in_folder <- function(name) file.path(arguments[1], name)
numbers <- function(name) readBin(in_folder(name), "double", file.size(in_folder(name)) / 8)

table <- data.frame(matrix(numbers("X"), ncol = 4, byrow = TRUE), y = numbers("y"))
formula <- y ~ s(X1, bs = "cr") + s(X2, bs = "cr") + s(X3, bs = "cr") + s(X4, bs = "cr")
family <- arguments[3]
solve <- switch(arguments[2],
  "gam" = function(rows) gam(y ~ s(X1) + s(X2) + s(X3) + s(X4), family, rows, method = "REML"),
  "gam, cubic splines" = function(rows) gam(formula, family, rows, method = "REML"),
  "bam" = function(rows) bam(formula, family, rows),
  "bam, discrete" = function(rows) bam(formula, family, rows, discrete = TRUE)
)
invisible(solve(table[1:500, ])) # which loads the code
clock <- system.time(fit <- solve(table))
writeBin(c(clock[["elapsed"]], fit$linear.predictors), in_folder("output"))
