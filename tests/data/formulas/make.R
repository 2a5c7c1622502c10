# Draws messy tables and random formulas, and stores what R makes of them.
# Run `Rscript make.R` in this folder. Made with R 4.2.2; it needs jsonlite.
library(splines)
options(scipen = 9)
set.seed(1)

draw <- function(n, gaps) {
  d <- data.frame(
    x = round(rnorm(n), 3), z = round(rexp(n) + 0.1, 3), age = sample(18:90, n, TRUE),
    big = as.double(sample(1e5:3e6, n)), smoker = rbinom(n, 1, 0.4), k = sample(1:3, n, TRUE),
    g = sample(c("b", "a", "c"), n, TRUE), h = sample(c("no dose", "high"), n, TRUE),
    w = sample(c(1, 2, 0.5), n, TRUE)
  )
  d$packs <- ifelse(d$smoker == 1, round(rexp(n), 2), NA)
  d$count <- rpois(n, exp(1.5 + 0.2 * d$x + 0.3 * (d$g == "c")))
  d$y <- round(d$x + d$smoker + rnorm(n), 3)
  for (name in gaps) d[sample(n, n %/% 20), name] <- NA
  d
}
tables <- list(
  whole = draw(150, NULL),
  gaps = draw(170, c("x", "z", "age", "smoker", "g", "k", "y", "count")),
  sorted = draw(160, c("x", "h", "big", "y")),
  new = draw(20, c("x", "g", "age"))
)
tables$sorted <- tables$sorted[order(tables$sorted$g, tables$sorted$age), ]
for (name in names(tables)) {
  write.csv(tables[[name]], paste0(name, ".csv"), row.names = FALSE, na = "")
}

# Each is written for jaxglm, and then for R if that differs.
numbers <- list(
  "x", "z", "age", "smoker", "log(z)", "log(z + 1, 2)", "sqrt(z)", "exp(x / 4)", "abs(x)",
  "I(x^2)", "I(z^(1/2))", "I(-x^2 + 2^-z)", "log(z^2 + (x - 1)^2)", "I(big^3 / 1e18)",
  "pmin(x, 0.5)", "pmax(age - 50, 0)", "ifelse(smoker, packs, 0)", "ifelse(x > 0, z, -z)",
  "I(x * (z > 1))", "I((x > 0) + (age > 50))", "I(big * big * big * (age > 30 & z < 3) / 1e18)",
  "I(1 * (age > 60 | smoker))", "I(1 * (x > 0 & z > 0.5 | k == 2))", "scale(age)", "scale(log(z))",
  "bs(x, df = 4)", "bs(age, knots = 50, degree = 2)", "I(x * scale(z))",
  c("I(x**2 / (1 + z))", "I(x^2 / (1 + z))"), c("exp10(x / 5)", "I(10^(x / 5))"),
  c("I(z * ~smoker)", "I(z * !smoker)"), c("center(z)", "scale(z, scale = FALSE)"),
  c("I(1 * ((smoker | k == 1) == (x > 0)))", "I(1 * ((smoker | k == 1) == (x > 0)))"),
  c("poly(w + big / 1e6, 2, raw = True)", "poly(w + big / 1e6, 2, raw = TRUE)"),
  c("lag(x)", "c(NA, head(x, -1))"), c("I(z - lag(z, 2))", "I(z - c(NA, NA, head(z, -2)))"),
  c("I(1 * (lag(age) > 50))", "I(1 * (c(NA, head(age, -1)) > 50))"),
  c("I(cumsum(w)^2 / 1e4)", "I(cumsum(w)^2 / 1e4)"), c("I(x.diff())", "c(NA, diff(x))"),
  c("I(z - z.mean())", "I(z - mean(z, na.rm = TRUE))"),
  c("I(x.fillna(0))", "ifelse(is.na(x), 0, x)")
)
factors <- list(
  "g", "h", c("C(k)", "factor(k)"), c("C(age > 50)", "factor(age > 50)"),
  c("C(g, contr.treatment('c'))", "relevel(factor(g), 'c')"), c("C(age // 40)", "factor(age %/% 40)"),
  c("C(x > 0 & smoker)", "factor(x > 0 & smoker)")
)
# In those that are named "same", both programs must choose the same columns.
shapes <- c(
  same = "N + M", same = "N + F", same = "N * F", same = "F * G + N", same = "N * M + F",
  same = "(N + F + G)^2 - F:G", same = "N + F + offset(log(w))",
  "N:F", "N %in% F", "F / N", "0 + F + N", "F:G + M", "N + M %in% F - 1", "F + G %in% F + N"
)
fill <- function(shape, parts, side) {
  words <- strsplit(shape, "")[[1]]
  chosen <- words %in% names(parts)
  words[chosen] <- vapply(parts[words[chosen]], function(x) x[min(side, length(x))], "")
  paste(words, collapse = "")
}
reads <- function(part) all.vars(str2lang(part[length(part)]))

cases <- list()
while (length(cases) < 300) {
  parts <- setNames(c(sample(numbers, 2), sample(factors, 2)), c("N", "M", "F", "G"))
  if (anyDuplicated(unlist(lapply(parts, reads)))) next
  shape <- sample(shapes, 1)
  family <- sample(c("gaussian", "poisson"), 1)
  left <- if (family == "gaussian") "y ~" else "count ~"
  name <- sample(c("whole", "gaps", "sorted"), 1)
  weighted <- runif(1) < 0.3
  d <- tables[[name]]
  rownames(d) <- NULL
  d$prior <- if (weighted) d$w else 1
  formula <- as.formula(paste(left, fill(shape, parts, 2)))
  fit <- suppressWarnings(glm(formula, family, d, weights = prior, epsilon = 1e-12))
  X <- model.matrix(fit)
  if (!fit$converged || qr(X)$rank < ncol(X) || ncol(X) > 16) next
  ours <- paste(left, fill(shape, parts, 1))
  # R would take these from the new rows, where jaxglm refuses or remembers the training rows.
  pooled <- grepl("cumsum|diff|mean|\\* scale", ours)
  cases[[length(cases) + 1]] <- list(
    formula = ours, table = name, family = family, weighted = weighted, rank = fit$rank,
    dropped = I(setdiff(seq_len(nrow(d)), as.integer(rownames(X))) - 1), deviance = deviance(fit),
    fitted = unname(head(fitted(fit), 4)),
    column_sums = if (names(shape) == "same") sort(unname(colSums(X))),
    coef = if (names(shape) == "same") sort(unname(coef(fit))),
    predicted = if (!pooled) unname(suppressWarnings(predict(fit, tables$new, type = "link")))
  )
}
lines <- vapply(cases, jsonlite::toJSON, "", auto_unbox = TRUE, digits = I(10), na = "null", null = "null")
writeLines(lines, "cases.jsonl")
