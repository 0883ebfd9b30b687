"""The library's algorithms as one would write them in PyTorch, scikit-learn and GUDHI."""

import warnings

import numpy as np

C_GRID = (0.01, 0.1, 1.0, 10.0, 100.0)
SOLVER = "newton-cg"  # the fastest of scikit-learn's on these rows


def tcr_dis_losses(rows, labels, layers, steps, noise, unrolled):
    """Train TCR-DIS in PyTorch from the given `(matrix, bias)` layers, and return its losses.

    If `unrolled`, each probe is fitted from zero and differentiated through its Newton steps, as
    in the paper. Otherwise it starts from the last fit, and only the final step has a gradient.
    """
    import torch
    from torch.nn.functional import binary_cross_entropy_with_logits as log_loss

    rows, labels = torch.tensor(rows), torch.tensor(labels, dtype=torch.float32)
    first, bias, second, offset = parameters = [
        torch.tensor(part, requires_grad=True) for layer in layers for part in layer
    ]
    count, width = rows.shape
    ridge = torch.cat([torch.full((width,), 1 / 0.01), torch.zeros(1)])
    starts = {}

    def score(features, target, name):
        inputs = torch.cat([features / features.std(0, correction=0), torch.ones(count, 1)], 1)

        def slope(weights):
            return (torch.sigmoid(inputs @ weights) - target) @ inputs + ridge * weights

        weights = torch.zeros(width + 1) if unrolled else starts.get(name, torch.zeros(width + 1))
        with torch.set_grad_enabled(unrolled):
            for _ in range(100):
                chance = torch.sigmoid(inputs @ weights)
                hessian = (inputs.T * (chance * (1 - chance))) @ inputs + torch.diag(ridge)
                factor = torch.linalg.cholesky(hessian)
                step = torch.cholesky_solve(slope(weights)[:, None], factor)[:, 0]
                # A warm start can be far off, and a full Newton step from there diverges.
                reach = 1 if unrolled else max((inputs @ step).abs().max() / 4, 1)
                weights = weights - step / reach
                if step.abs().max() < 1e-2:
                    break
        if not unrolled:
            starts[name] = weights
            weights = weights - torch.cholesky_solve(slope(weights)[:, None], factor)[:, 0]
        return log_loss(target.mean().logit().expand(count), target) - log_loss(
            inputs @ weights, target
        )

    def describe(features):
        features = features - features.mean(0)
        cross = features.T @ (labels - labels.mean(0))
        read = torch.linalg.solve(features.T @ features, cross)
        scores, left = [], []
        for own, other in ((0, 1), (1, 0)):
            write = cross[:, other] / (cross[:, other] @ read[:, other])
            erased = features - torch.outer(features @ read[:, other], write)
            scores.append(score(features, labels[:, own], ("before", own)))
            left.append(score(erased, labels[:, own], ("after", own)))
        scores = torch.stack(scores)
        interference = (1 - torch.stack(left) / scores).clamp(0, 1).mean()
        return scores, scores.min().detach() * interference

    reference = describe(rows)[0].detach()
    optimizer = torch.optim.Adam(parameters, 1e-2, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    losses = []
    for _ in range(steps):
        hidden = torch.addmm(bias, rows + noise * torch.randn_like(rows), first).relu()
        scores, saddle = describe(torch.addmm(offset, hidden, second))
        loss = saddle**2 + ((scores - reference) ** 2).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return np.array(losses)


def rlace_direction(rows, concept, steps):
    """The direction that RLACE removes at rank 1, with the reference's settings."""
    import torch
    from torch.nn.functional import binary_cross_entropy_with_logits as log_loss

    torch.manual_seed(0)
    rows, concept = torch.tensor(rows - rows.mean(0)), torch.tensor(concept, dtype=torch.float32)
    rows, (count, width) = rows / rows.std(), rows.shape
    relaxed = (0.1 * torch.randn(width, width)).requires_grad_()
    probe = torch.nn.Linear(width, 1)
    eraser, predictor = (
        torch.optim.SGD(own, 0.005, weight_decay=1e-4) for own in ([relaxed], probe.parameters())
    )

    def play(optimizer, sign):
        batch = torch.randint(count, (128,))
        seen = probe.weight[0] - relaxed @ probe.weight[0]
        optimizer.zero_grad()
        (sign * log_loss(rows[batch] @ seen + probe.bias, concept[batch])).backward()
        optimizer.step()

    for _ in range(steps):
        play(eraser, -1)
        with torch.no_grad():
            values, vectors = torch.linalg.eigh((relaxed + relaxed.T) / 2)
            kinks = torch.cat([values, values - 1]).sort(descending=True).values
            shift = np.interp(1, (values - kinks[:, None]).clamp(0, 1).sum(1), kinks)
            relaxed.copy_(vectors * (values - shift).clamp(0, 1) @ vectors.T)
        play(predictor, 1)
    return vectors[:, -1].numpy()


def inlp_projection(rows, concept, rounds):
    from sklearn.linear_model import LogisticRegression

    left, projection = rows - rows.mean(0), np.eye(rows.shape[1], dtype=rows.dtype)
    for _ in range(rounds):
        probe = LogisticRegression(solver=SOLVER, max_iter=1000).fit(left / left.std(), concept)
        direction = projection @ probe.coef_[0].astype(rows.dtype)
        direction /= np.linalg.norm(direction)
        left = left - np.outer(left @ direction, direction)
        projection -= np.outer(direction, direction)
    return projection


def evaluation(features, concept, task, split):
    """Test accuracy, worst-group accuracy and leakage."""
    from sklearn.linear_model import LogisticRegression

    train, val, test = (split == name for name in ("train", "val", "test"))
    rows = (features - features[train].mean(0)) / features[train].std(0)
    parts = [rows[part] for part in (train, val, test)]

    def right(labels):
        probe, best = LogisticRegression(solver=SOLVER, warm_start=True, max_iter=1000), -1
        for C in C_GRID:
            probe.set_params(C=C).fit(parts[0], labels[train])
            if (accuracy := np.mean(probe.predict(parts[1]) == labels[val])) > best:
                best, hits = accuracy, probe.predict(parts[2]) == labels[test]
        return hits

    found, leaked, groups = right(task), right(concept), (2 * task + concept)[test]
    worst = min(found[groups == group].mean() for group in range(4))
    return np.array([found.mean(), worst, sum(leaked[groups % 2 == c].mean() for c in (0, 1)) - 1])


def diagram(scores, saddles):
    """(death, birth) of each peak that dies later than it is born, by ascending birth."""
    import gudhi

    levels = -saddles.astype(float)
    np.fill_diagonal(levels, -scores)
    tree = gudhi.SimplexTree.create_from_array(levels)
    tree.compute_persistence()
    points = -tree.persistence_intervals_in_dimension(0)[:, ::-1]
    return np.maximum(points[points[:, 1].argsort()], 0)


def fit_five_attackers(versions, concept):
    """One fit of each on each version of the rows, with no cross-validation, scoring or heads."""
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.linear_model import LogisticRegression
    from sklearn.neural_network import MLPClassifier
    from sklearn.preprocessing import scale
    from sklearn.svm import SVC

    models = [
        LogisticRegression(),
        SVC(kernel="poly", degree=2, coef0=1),
        SVC(),
        HistGradientBoostingClassifier(),
        MLPClassifier(random_state=0),
    ]
    with warnings.catch_warnings(action="ignore"):
        for rows in map(scale, versions):
            for model in models:
                model.fit(rows, concept)
